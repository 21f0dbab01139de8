"""The stages of a training job, its loop, and the state that the loop changes."""
