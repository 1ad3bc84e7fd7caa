"""`ttbundle smoke`: does this bundle answer, and with the right weights? The entry point is `run.smoke`."""
