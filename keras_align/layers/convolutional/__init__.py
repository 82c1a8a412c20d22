"""ConvS2S layers."""
