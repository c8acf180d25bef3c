"""An image's file as pixels, within limits."""
