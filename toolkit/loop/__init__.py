"""The toolkit's additions to Lightning's loop: the order of callbacks, and the end of a step."""
