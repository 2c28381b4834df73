// People paste messages into the search, which would take `--flag` to mean "without flag" and "word" to mean "required".
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
  const plain = target.value.replace(/[`"]/g, "").replace(/(^|[\s(])-+/g, "$1");
  if (plain !== target.value) target.value = plain;
});
