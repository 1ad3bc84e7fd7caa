"""`ttbundle smoke`: does this bundle answer, and with the right weights? `run.smoke` is the way in."""
