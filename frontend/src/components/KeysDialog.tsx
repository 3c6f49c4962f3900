import { Dialog } from "./primitives";

const SHORTCUTS = {
  Everywhere: {
    C: "Cohort",
    S: "Open the next suggested slide",
    "/": "Filter the cohort",
    "Ctrl+Z": "Undo",
    "Ctrl+Shift+Z": "Redo",
    "?": "This list",
  },
  Slide: {
    "1–9": "Label with a class",
    "Digit 0": "Remove the label",
    N: "Next slide",
    P: "Previous slide",
    O: "Next overlay",
    H: "Hide or show the overlay",
    "Arrow keys": "Pan",
    "+ −": "Zoom",
    F: "Fit the slide",
  },
  Marks: {
    V: "Pan and select",
    M: "Mark points",
    G: "Draw a polygon",
    X: "Mark artifacts to ignore",
    Q: "Find tiles like a tile",
    R: "Find tiles like a region",
    Delete: "Delete the selected mark",
    Esc: "Cancel",
  },
};

export function KeysDialog({ onClose }: { onClose: () => void }) {
  return (
    <Dialog title="Keyboard shortcuts" onClose={onClose}>
      <div class="shortcuts">
        {Object.entries(SHORTCUTS).map(([title, shortcuts]) => (
          <section key={title}>
            <h3>{title}</h3>
            {Object.entries(shortcuts).map(([key, action]) => (
              <p key={key} class="line">
                <span class="spacer">{action}</span>
                <kbd>{key}</kbd>
              </p>
            ))}
          </section>
        ))}
      </div>
    </Dialog>
  );
}
