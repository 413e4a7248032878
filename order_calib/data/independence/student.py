"""How many standard errors a 95 % interval reaches, when the error comes from few examples."""

Z = 1.959964
_FIRST = (12.706205, 4.302653, 3.182446, 2.776445)


def student_95(degrees: int) -> float:
    """Student's quantile at 0.975: Fisher's expansion, after the few that it gets wrong.

    >>> round(student_95(5), 2), round(student_95(30), 3)
    (2.57, 2.042)
    """
    if degrees <= len(_FIRST):
        return _FIRST[degrees - 1] if degrees > 0 else float("inf")
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
    )
    return Z + sum(term / degrees**power for power, term in enumerate(terms, 1))
