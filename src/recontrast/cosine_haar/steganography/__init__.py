"""Embedding and extraction of encrypted messages in 2D images and volumes."""
