for (const button of document.querySelectorAll(".shelf button")) {
  button.addEventListener("click", () => {
    for (const place of button.closest(".shelf").querySelectorAll(".picture")) {
      const url = place.dataset.src;
      const fail = () => place.replaceChildren(`Cannot show ${url.slice(0, 200)}`);
      place.classList.add("asked");
      if (/^(https?|file):\/\//i.test(url)) {
        const image = new Image();
        image.addEventListener("error", fail);
        image.alt = "";
        image.src = url;
        place.replaceChildren(image);
      } else {
        fail();
      }
    }
    button.remove();
  });
}
