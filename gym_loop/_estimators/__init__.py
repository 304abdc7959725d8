"""Ways of cutting a trajectory into segments, behind one interface."""
