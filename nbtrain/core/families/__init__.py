"""What is known about each model family without torch or a download."""
