"""What all of the recipes use. Importing this package loads no torch."""
