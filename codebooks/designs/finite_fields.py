"""Arithmetic in finite fields and on polynomials over GF(2).

An element of GF(p^m), or a polynomial, is the integer whose base-p digits are its coefficients.
"""

import itertools
import math
from functools import cache

import numpy as np

from codebooks.arrays import Integers, Signs


@cache
def factor_prime_power(number: int) -> tuple[int, int] | None:
    """Return (p, m) if number = p^m for a prime p, else None."""
    if number < 2:
        return None
    prime = next((divisor for divisor in range(2, math.isqrt(number) + 1) if number % divisor == 0), number)
    degree = round(math.log(number, prime))
    return (prime, degree) if prime**degree == number else None


@cache
def compute_antilog_table(prime: int, degree: int) -> Integers:
    """Return 1, g, g^2, ... for a primitive element g of GF(prime^degree): every non-zero element once."""
    one = [0] * (degree - 1) + [1]
    # Try each modulus x^degree - reduction(x) until x generates the field.
    for reduction in itertools.product(range(prime), repeat=degree):
        if not reduction[-1]:
            continue
        powers = [one]
        while True:
            leading, *rest = powers[-1]
            power = [(digit + leading * term) % prime for digit, term in zip([*rest, 0], reduction, strict=True)]
            if power == one:
                break
            powers.append(power)
        if len(powers) == prime**degree - 1:
            return np.array(powers, np.int64) @ prime ** np.arange(degree - 1, -1, -1)
    raise AssertionError("every finite field has a primitive element")


def build_jacobsthal_matrix(field_size: int) -> Signs:
    """Return the matrix whose entry [a, b] is 1 if a - b is a square, 0 if a = b, else -1. `field_size` is odd."""
    factors = factor_prime_power(field_size)
    assert factors is not None
    prime, degree = factors
    characters = np.full(field_size, -1, np.int8)
    characters[compute_antilog_table(prime, degree)[::2]] = 1
    characters[0] = 0
    radix_powers = prime ** np.arange(degree)
    digits = np.arange(field_size)[:, None] // radix_powers % prime
    return np.stack([characters[(element - digits) % prime @ radix_powers] for element in digits])


def multiply_polynomials(first: int, second: int) -> int:
    """Return the product over GF(2)."""
    product = 0
    for bit in range(second.bit_length()):
        product ^= first << bit if second >> bit & 1 else 0
    return product


@cache
def compute_cyclotomic_factors(order: int) -> list[int]:
    """Return the irreducible factors of x^order + 1 over GF(2), for an odd `order`."""
    # The polynomial of a cyclotomic coset is idempotent: it is 0 or 1 modulo each factor, so it separates factors.
    idempotents = []
    remaining = set(range(order))
    while remaining:
        exponent = min(remaining)
        idempotents.append(0)
        while exponent in remaining:
            remaining.remove(exponent)
            idempotents[-1] |= 1 << exponent
            exponent = 2 * exponent % order
    factors = [1 << order | 1]
    for idempotent in idempotents:
        if len(factors) < len(idempotents):
            divisors = (_compute_gcd(factor, idempotent ^ value) for factor in factors for value in (0, 1))
            factors = [divisor for divisor in divisors if divisor > 1]
    return sorted(factors)


def _compute_gcd(first: int, second: int) -> int:
    while second:
        length = second.bit_length()
        while (shift := first.bit_length() - length) >= 0:
            first ^= second << shift
        first, second = second, first
    return first
