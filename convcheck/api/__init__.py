"""What the commands do, as functions. They print nothing."""
