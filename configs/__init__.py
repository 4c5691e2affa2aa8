"""The packaged configs, installed as `recipes.configs`."""
