"""Turns what earlier releases stored into today's records. Nothing else knows of those formats."""
