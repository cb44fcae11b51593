"""The adaptive Cosine+Haar transform of Alobaidi and Mikhael: feature extraction and steganography."""
