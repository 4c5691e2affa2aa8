"""What the toolkit adds to Lightning's loop: the order of callbacks, and the end of a step."""
