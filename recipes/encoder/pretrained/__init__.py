"""Weights that timm, torchvision and Hugging Face publish, each with its own preprocessing."""
