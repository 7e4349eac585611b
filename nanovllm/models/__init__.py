"""From a checkpoint's files to a decoder. One decoder serves every family."""
