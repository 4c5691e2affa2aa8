"""SpikeGuard beside other guards, in accidents, in lasting changes and in clean runs."""
