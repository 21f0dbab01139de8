"""The uploader and grid in plain ipywidgets, for a front end that cannot load anywidget."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from nbtrain.core.secrets import holds_token
from nbtrain.projects.pages import FILTERS, PAGE
from nbtrain_widgets import parts

Act = Callable[..., None]
_PICTURE_STYLE = "display:block;height:150px;max-width:200px;object-fit:contain"


class PlainTile(widgets.VBox):
    """It stays with its photo, so that an edit which arrives late cannot land on another."""

    def __init__(self, file: str, act: Act) -> None:
        self.picture, self.remarks = widgets.HTML(), widgets.HTML()
        self.caption = widgets.Textarea(rows=4, continuous_update=False, layout={"width": "200px"})
        self.shown, self.is_removed = "", False
        self.file, self.act = file, act
        self.caption.observe(self._edited, "value")
        self.remove = parts.button("Remove", lambda: act("restore" if self.is_removed else "remove", file=file))
        super().__init__([self.picture, self.caption, self.remarks, self.remove], layout={"width": "210px"})

    def display(self, tile: dict[str, Any]) -> None:
        picture = f'<img alt="" style="{_PICTURE_STYLE}" src="{tile["picture"]}">'
        self.picture.value = (picture if tile["picture"] else "") + parts.text(tile["file"], small=True)
        self.shown, self.is_removed = tile["caption"], tile["removed"]
        self.caption.value = self.shown
        self.remarks.value = "".join(
            parts.text("; ".join(tile[kind]), colour, small=True)
            for kind, colour in (("errors", parts.RED), ("warnings", parts.AMBER))
        ) + parts.text(tile["note"], parts.GREY, small=True)
        self.remove.description = "Put back" if tile["removed"] else "Remove"

    def _edited(self, change: dict[str, Any]) -> None:
        if change["new"] != self.shown:
            self.act("edit", file=self.file, caption=change["new"])

    def close(self) -> None:
        for child in self.children:
            child.close()
        super().close()


class PlainGrid(widgets.VBox):
    def __init__(self, act: Act, receive: Callable[[dict[str, bytes]], object]) -> None:
        self.act, self.number = act, 1
        self.made: dict[str, PlainTile] = {}
        self.folder, self.heading, self.message, self.place = (widgets.HTML() for _ in range(4))
        self.search, self.old, self.new = (
            widgets.Text(placeholder=text, continuous_update=False, layout={"width": "170px"})
            for text in ("Search", "Find in captions", "Replace with")
        )
        self.filter = widgets.Dropdown(
            options=[(text, key) for key, text in FILTERS.items()], layout={"width": "130px"}
        )
        self.search.observe(lambda change: act("show", search=change["new"]), "value")
        self.filter.observe(lambda change: act("show", filter=change["new"]), "value")
        self.undo = parts.button("Undo", lambda: act("undo"))
        replace = parts.button("Replace all", lambda: act("replace", old=self.old.value, new=self.new.value))
        back, on = (parts.button(text, self._turner(by)) for text, by in (("Previous", -1), ("Next", 1)))
        self.offers = {name: parts.button("", partial(act, name)) for name in ("caption", "mask", "crop")}
        self.tiles = widgets.Box(layout={"flex_flow": "row wrap"})
        self.tools, self.pager = (
            parts.row(self.search, self.filter, self.old, self.new, replace),
            parts.row(back, self.place, on),
        )
        upload = parts.row(parts.Upload("Upload", receive), self.folder)
        said, offers = parts.row(self.message, self.undo), parts.row(*self.offers.values())
        super().__init__([upload, said, self.heading, offers, self.tools, self.tiles, self.pager])

    def display(self, view: dict[str, Any]) -> None:
        self.number = view["number"]
        self.folder.value = parts.text(
            f"This button takes up to 10 MB at a time. Larger sets can go straight into {view['folder']}",
            parts.GREY,
            True,
        )
        self.message.value = parts.text(view["message"], parts.RED if view["is_error"] else parts.GREEN)
        self.heading.value = parts.text(view["heading"]) + parts.text(
            "\n".join(view["others"]), parts.AMBER, small=True
        )
        self.place.value = parts.text(f"Page {view['number']} of {view['last']}")
        for widget, visible in (
            (self.undo, view["can_undo"]),
            (self.tools, view["heading"]),
            (self.pager, view["last"] > 1),
        ):
            parts.show(widget, visible)
        for name, button in self.offers.items():
            button.description = view["offers"].get(name, "")
            parts.show(button, name in view["offers"])
        for box in (self.search, self.old, self.new):
            if holds_token(box.value):
                box.value = ""
        for tile in view["tiles"]:
            key = tile["key"]
            # Put last, since the tiles that were shown longest ago are closed.
            self.made[key] = self.made.pop(key) if key in self.made else PlainTile(tile["file"], self.act)
            self.made[key].display(tile)
        self.tiles.children = tuple(self.made[tile["key"]] for tile in view["tiles"])
        for key in list(self.made)[: -3 * PAGE]:
            self.made.pop(key).close()

    def _turner(self, by: int) -> Callable[[], None]:
        return lambda: self.act("show", number=max(1, self.number + by))
