"""Loading an optimizer's state under changed settings, or from a plain run."""
