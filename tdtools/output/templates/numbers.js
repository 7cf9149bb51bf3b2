
// A name may break anywhere, so that it fits a narrow window. CSS alone cannot exempt its numbers.
const NUMBER = /(0x[\da-f]{1,16}|\d[\d,.]{0,18}\d(?: (?:\u00b5s|ms|[KMG]iB)\b)?)/;

function keepNumbersWhole(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const nodes = [];
  while (walker.nextNode()) nodes.push(walker.currentNode);
  for (const node of nodes.filter((each) => !each.parentNode.closest("script, svg, .values code") && NUMBER.test(each.data))) {
    const number = (textContent) => Object.assign(document.createElement("span"), { className: "number", textContent });
    node.replaceWith(...node.data.split(NUMBER).map((part, n) => (n % 2 ? number(part) : part)));
  }
}

keepNumbersWhole(document.body);
