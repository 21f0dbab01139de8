"""What runs in the user's process: checks, the supervisor and `Run`. It never imports torch or the worker."""
