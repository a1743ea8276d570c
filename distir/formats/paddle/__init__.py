"""Paddle's saved models and live programs."""
