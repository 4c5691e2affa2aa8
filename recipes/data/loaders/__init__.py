"""From images to batches: in memory, cached or streamed."""
