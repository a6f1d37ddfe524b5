// Compiles afterrun.ts into dist/, for ESM and for CommonJS.
// Given a folder, it copies the ESM file there.

import { execSync } from "node:child_process";
import { copyFileSync, existsSync, mkdirSync, rmSync } from "node:fs";

// Standard output is kept for the tarball's name.
const run = (command) => execSync(command, { stdio: ["ignore", 2, 2] });

// This lets `npm pack` work in a fresh clone.
if (!existsSync("node_modules/typescript")) {
  run("npm install --include=dev --no-package-lock --no-audit --dry-run=false");
}

rmSync("dist", { recursive: true, force: true });
mkdirSync("dist");
// TypeScript chooses a file's module system by its suffix.
const sources = ["dist/afterrun.mts", "dist/afterrun.cts"];
for (const source of sources) copyFileSync("afterrun.ts", source);
const flags = "--strict --declaration --target es2022 --module node16 --types node --skipLibCheck";
run(`node node_modules/typescript/bin/tsc ${flags} ${sources.join(" ")}`);
for (const source of sources) rmSync(source);

if (process.argv[2]) copyFileSync("dist/afterrun.mjs", `${process.argv[2]}/afterrun.mjs`);
