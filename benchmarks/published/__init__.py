"""Published experiments that two CPU cores can repeat in full."""
