"""The tools of the agent's tasks. Their facts are made up, so a model cannot answer without them."""

from collections.abc import Callable
from typing import Literal

import forge

City = Literal["Oslo", "Lima", "Cairo"]
Item = Literal["bolts", "hinges", "screws"]
Team = Literal["sales", "design", "support"]
Town = Literal["Leeds", "York", "Bath"]
Food = Literal["apple", "bagel", "egg"]


def temperature(city: City) -> int:
    """Today's temperature in a city, in degrees Celsius."""
    return {"Oslo": 13, "Lima": 22, "Cairo": 37}[city]


def wind_speed(city: City) -> int:
    """Today's wind speed in a city, in km/h."""
    return {"Oslo": 41, "Lima": 16, "Cairo": 28}[city]


def stock(item: Item) -> int:
    """How many of an item are in the warehouse."""
    return {"bolts": 340, "hinges": 58, "screws": 120}[item]


def aisle(item: Item) -> str:
    """The aisle in which an item is kept."""
    return {"bolts": "K7", "hinges": "R2", "screws": "M9"}[item]


def headcount(team: Team) -> int:
    """How many people work in a team."""
    return {"sales": 31, "design": 14, "support": 52}[team]


def room(team: Team) -> int:
    """The number of the room in which a team sits."""
    return {"sales": 204, "design": 317, "support": 129}[team]


def next_train(town: Town) -> str:
    """When the next train to a town leaves."""
    return {"Leeds": "10:42", "York": "11:17", "Bath": "12:05"}[town]


def fare(town: Town, tickets: int = 1) -> int:
    """The fare in pounds for so many tickets to a town."""
    return {"Leeds": 18, "York": 23, "Bath": 46}[town] * tickets


def calories(food: Food, count: int = 1) -> int:
    """The calories in so many of one food."""
    return {"apple": 83, "bagel": 260, "egg": 71}[food] * count


@forge.hookimpl
def forge_tools() -> dict[str, Callable[..., object]]:
    tools = (
        temperature,
        wind_speed,
        stock,
        aisle,
        headcount,
        room,
        next_train,
        fare,
        calories,
    )
    return {tool.__name__: tool for tool in tools}
