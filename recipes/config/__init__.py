"""From configs, options and Python values to one dict of settings, which is parsed once."""
