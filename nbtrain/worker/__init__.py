"""All torch code. It runs in a process of its own, and never imports the kernel."""
