"""The part of Fashion-MNIST that the quickstart trains on."""
