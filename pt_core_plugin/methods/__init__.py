"""The pretext tasks and the semi-supervised losses, each with its config, and the objectives that compute them."""
