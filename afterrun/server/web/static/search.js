// Takes a search further back by itself for as long as it has found nothing.
"use strict";

async function searchOn() {
  const link = document.querySelector("#results:not(:has(table)) #unread a");
  if (!link) return;
  const note = document.querySelector("#results .empty");
  note.textContent = "Nothing so far. Searching further back…";
  const page = await fetchPage(link.href).catch(() => null);
  if (!page?.getElementById("results")) {
    note.textContent = "The search was interrupted.";
    return;
  }
  for (const id of ["count", "results"]) document.getElementById(id).replaceWith(page.getElementById(id));
  history.replaceState(null, "", link.href);
  searchOn();
}

addEventListener("DOMContentLoaded", searchOn);
