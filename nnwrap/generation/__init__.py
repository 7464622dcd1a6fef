"""Generating tokens from a decoder or an encoder-decoder."""
