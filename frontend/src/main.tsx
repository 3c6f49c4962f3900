import { render } from "preact";
import { App } from "./App";
import { subscribeToProject } from "./project";
import "./styles/base.css";
import "./styles/views.css";
import "./styles/viewer.css";

// The response has set a cookie, so the token can leave the address bar.
history.replaceState(null, "", `/${location.hash}`);
subscribeToProject();
render(<App />, document.body);
