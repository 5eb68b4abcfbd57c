// The conversation follows an answer as it grows, unless the reader has scrolled up.
import { $, on } from "./dom.js";

export const scroll = { isFollowing: true };
let lastTop = 0;

export function startFollowing() {
  const scroller = $("#scroller");
  scroller.addEventListener("scroll", () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    scroll.isFollowing = isAtEnd || (scroll.isFollowing && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  const sizes = new ResizeObserver(() => scroll.isFollowing && follow(scroller));
  for (const element of [$("[data-part=transcript]"), $("[data-part=live]"), scroller]) sizes.observe(element);
}

// A scan has its progress and its summary at the top, so following stops there.
function follow(/** @type {Element} */ scroller) {
  const scan = !$("#live .entry, #live .problem") && $("#transcript .entry:last-child .scan");
  const topOf = (element) => element.getBoundingClientRect().top;
  scroller.scrollTo(0, scan ? scroller.scrollTop + topOf(scan) - topOf(scroller) : scroller.scrollHeight);
}

// Unfolding a part of a stored answer must not carry the reader past it.
on("click", "#transcript summary", () => (scroll.isFollowing = false));
