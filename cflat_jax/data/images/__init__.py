"""One image at a time: decoding it, scaling its pixels, and cutting views from it."""
