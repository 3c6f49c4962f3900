import { defineConfig } from "vite";

export default defineConfig({
  build: {
    outDir: "../src/dyko/server/static",
    emptyOutDir: true,
    license: { fileName: "licenses.md" },
    chunkSizeWarningLimit: 1500, // the bundle is served over loopback
  },
});
