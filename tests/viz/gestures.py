def swipe(page, *fingers):
    """Real touch input: each finger goes from its first pixel to its second."""
    session = page.context.new_cdp_session(page)
    for step in range(4):
        places = [[start + (stop - start) * step / 3 for start, stop in zip(*ends, strict=True)] for ends in fingers]
        points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(places)]
        session.send("Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.evaluate("new Promise(requestAnimationFrame)")


def double_click(page, x, y):
    page.mouse.dblclick(x, y)
    if page.context.browser.browser_type.name == "firefox":  # There, Playwright sends two single clicks.
        page.evaluate(
            """([clientX, clientY]) => document.elementFromPoint(clientX, clientY)
              .dispatchEvent(new MouseEvent("dblclick", {clientX, clientY, bubbles: true}))""",
            [x, y],
        )


def link_of(page):
    """The address, once the page has written it."""
    page.evaluate("async () => { while (address.timer) await new Promise((done) => setTimeout(done, 50)); }")
    return "#" + page.evaluate("location.hash.slice(1)")
