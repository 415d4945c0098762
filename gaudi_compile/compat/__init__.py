"""Every use of a private torch or transformers name: one file per hook, with its reason."""
