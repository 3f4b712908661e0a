"use strict";

// Depth is logarithmic: it serves every zoom, and the shading wants ratios of distances.
const POINT_SHADERS = [
  `#version 300 es
  layout(location = 0) in vec3 position;
  layout(location = 1) in vec4 colour;
  uniform mat3 axes;
  uniform vec3 target;
  uniform vec2 focus;
  uniform float range, size;
  out vec3 tint;
  void main() {
    vec3 seen = (position - target) * axes;
    float depth = range - seen.z;
    bool hidden = colour.a == 0.0 || depth < 1e-6;
    gl_Position = hidden ? vec4(2, 2, 2, 1) : vec4(seen.xy * focus / depth, log2(depth) / 20.0, 1);
    gl_PointSize = clamp(size / depth, 1.5, 40.0);
    tint = colour.rgb;
  }`,
  `#version 300 es
  precision highp float;
  in vec3 tint;
  out vec4 pixel;
  void main() {
    if (length(gl_PointCoord - 0.5) > 0.5) discard;
    pixel = vec4(tint, 1);
  }`,
];

// Eye-dome lighting: a pixel darkens where its neighbours are nearer, which shows shape without normals.
const SHADING_SHADERS = [
  `#version 300 es
  void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`,
  `#version 300 es
  precision highp float;
  uniform highp sampler2D colours, depths;
  uniform float strength, reach;
  out vec4 pixel;
  float depthAt(vec2 at) { return texture(depths, at / vec2(textureSize(depths, 0))).r * 40.0; }
  void main() {
    float own = depthAt(gl_FragCoord.xy), shadow = 0.0;
    for (int i = 0; i < 16; i++) {
      float angle = float(i) * 0.7854, ring = i < 8 ? 1.0 : 4.0;
      vec2 at = gl_FragCoord.xy + reach * ring * vec2(cos(angle), sin(angle));
      shadow += clamp((own - depthAt(at)) / ring, 0.0, 0.018);
    }
    vec3 colour = texelFetch(colours, ivec2(gl_FragCoord.xy), 0).rgb;
    pixel = vec4(own < 40.0 ? colour * exp(-strength * shadow) : colour, 1);
  }`,
];

/** As if the points covered a surface evenly. */
const pointSpacing = (count) => Math.min(3.4 / Math.sqrt(count), 0.04);

/** Draws points into textures, then shades those onto the canvas. */
class PointRenderer {
  constructor(gl, positions) {
    this.gl = gl;
    this.count = positions.length / 3;
    this.points = this.link(POINT_SHADERS);
    this.shading = this.link(SHADING_SHADERS);
    this.frame = gl.createFramebuffer();
    this.textures = [gl.createTexture(), gl.createTexture()];
    this.attributes = gl.createVertexArray();
    gl.bindVertexArray(this.attributes);
    this.addAttribute(0, 3, gl.FLOAT);
    gl.bufferData(gl.ARRAY_BUFFER, positions, gl.STATIC_DRAW);
    this.addAttribute(1, 4, gl.UNSIGNED_BYTE); // stays bound for setColours
  }

  link(sources) {
    const gl = this.gl;
    const program = gl.createProgram();
    sources.forEach((source, index) => {
      const shader = gl.createShader(index ? gl.FRAGMENT_SHADER : gl.VERTEX_SHADER);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    });
    gl.linkProgram(program);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
    return program;
  }

  addAttribute(location, size, type) {
    const gl = this.gl;
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.enableVertexAttribArray(location);
    gl.vertexAttribPointer(location, size, type, type !== gl.FLOAT, 0, 0);
  }

  /** Four bytes a point; a point with alpha 0 is hidden. */
  setColours(rgba) {
    this.gl.bufferData(this.gl.ARRAY_BUFFER, rgba, this.gl.DYNAMIC_DRAW);
  }

  resize(width, height) {
    const gl = this.gl;
    if (width === this.width && height === this.height) return;
    Object.assign(this, { width, height });
    Object.assign(gl.canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.frame);
    const layouts = [
      [gl.COLOR_ATTACHMENT0, gl.RGBA8, gl.RGBA, gl.UNSIGNED_BYTE],
      [gl.DEPTH_ATTACHMENT, gl.DEPTH_COMPONENT24, gl.DEPTH_COMPONENT, gl.UNSIGNED_INT],
    ];
    layouts.forEach(([attachment, stored, format, type], unit) => {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, this.textures[unit]);
      gl.texImage2D(gl.TEXTURE_2D, 0, stored, width, height, 0, format, type, null);
      for (const key of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(gl.TEXTURE_2D, key, gl.NEAREST);
      for (const key of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) gl.texParameteri(gl.TEXTURE_2D, key, gl.CLAMP_TO_EDGE);
      gl.framebufferTexture2D(gl.FRAMEBUFFER, attachment, gl.TEXTURE_2D, this.textures[unit], 0);
    });
  }

  draw(camera, pointScale, shaded) {
    const { clientWidth, clientHeight } = this.gl.canvas;
    const ratio = Math.max(1.5, Math.min(window.devicePixelRatio, 2)); // oversampling smooths the edges
    this.resize(Math.ceil(clientWidth * ratio) || 1, Math.ceil(clientHeight * ratio) || 1);
    this.drawPoints(camera, pointScale);
    this.drawShading(shaded ? 6 : 0, ratio);
  }

  drawPoints(camera, pointScale) {
    const gl = this.gl;
    const at = (name) => gl.getUniformLocation(this.points, name);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.frame);
    gl.enable(gl.DEPTH_TEST);
    gl.clearColor(0x12 / 255, 0x16 / 255, 0x1e / 255, 1);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.useProgram(this.points);
    gl.uniformMatrix3fv(at("axes"), false, camera.axes().flat());
    gl.uniform3fv(at("target"), camera.target);
    gl.uniform2f(at("focus"), (camera.focalLength * this.height) / this.width, camera.focalLength);
    gl.uniform1f(at("range"), camera.distance);
    gl.uniform1f(at("size"), (pointScale * pointSpacing(this.count) * camera.focalLength * this.height) / 2);
    gl.bindVertexArray(this.attributes);
    gl.drawArrays(gl.POINTS, 0, this.count);
  }

  drawShading(strength, reach) {
    const gl = this.gl;
    const at = (name) => gl.getUniformLocation(this.shading, name);
    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.disable(gl.DEPTH_TEST);
    gl.useProgram(this.shading);
    gl.uniform1i(at("colours"), 0);
    gl.uniform1i(at("depths"), 1);
    gl.uniform1f(at("strength"), strength);
    gl.uniform1f(at("reach"), reach);
    gl.bindVertexArray(null);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }
}
