"""Fused updates, which hold arithmetic only, and their check. All are imported on first use."""
