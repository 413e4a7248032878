"""How many standard errors a 95 % interval reaches, when the error comes from few examples."""

import math

Z = 1.959964
_FIRST = (math.inf, 12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912, 2.364624, 2.306004)


def student_95(degrees: int) -> float:
    """Student's quantile at 0.975: from a table, and then by a formula that is within 0.005 %.

    >>> round(student_95(9), 2), round(student_95(30), 3)
    (2.26, 2.042)
    """
    if degrees < len(_FIRST):
        return _FIRST[degrees]
    return math.sqrt(degrees * math.expm1(Z**2 * (degrees - 1.5) / (degrees - 1) ** 2))
