"""Every kind of policy that users have, behind one interface."""
