"""The run loop: `fit`, and the placement of seeds on devices and hosts."""
