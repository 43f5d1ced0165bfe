"""Windows that slide over an image: patches, pools and depthwise convolutions."""
