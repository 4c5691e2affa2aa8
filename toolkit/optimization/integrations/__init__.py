"""One module for each Lightning integration. They depend on the scheduler, never the reverse."""
