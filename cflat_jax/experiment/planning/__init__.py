"""From options to a plan, which settles and checks everything before a run trains."""
