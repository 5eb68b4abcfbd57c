"""Puts a checkpoint's weights on the cards: plain, quantized, or with an adapter."""
