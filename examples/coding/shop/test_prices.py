import unittest

from prices import discounted


class Discounts(unittest.TestCase):
    def test_a_tenth_off(self) -> None:
        self.assertEqual(discounted(2000, 10), 1800)
