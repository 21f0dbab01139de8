"""What runs inside the worker, from class images to the last step."""
