"""Log odds that a rise in validation is real. From scripts/fitting/verdicts.py."""

TURN_WEIGHTS = {
    "constant": -4.40,
    "rise": 3.26,
    "rise_in_noise": -3.66,
    "rise_in_slow_noise": 1.31,
    "rise_held_in_noise": 2.14,
    "earlier_rise_that_passed": -1.63,
    "steadiness": 2.75,
    "rise_in_late_noise": 0.76,
    "rise_along_a_line": 1.96,
    "persistence_around_it": -1.71,
    "checks_since": 2.51,
    "checks": -1.36,
    "few_checks": 5.85,
    "descent": -1.11,
    "descent_beyond_rise": 4.48,
}
