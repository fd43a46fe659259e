"""A task of two dependent calls: a look tells which door to open."""

COLOURS = ("red", "green", "blue")


class Doors:
    def reset(self, colour, **row):
        self.colour, self.opened, self.done = colour, None, False

    def look(self) -> str:
        """Look."""
        return self.colour

    def enter(self, door: str) -> str:
        """Enter.

        Args:
            door: Which.
        """
        self.opened, self.done = door, True
        return "Entered"

    def get_reward(self):
        return float(self.opened == self.colour)
